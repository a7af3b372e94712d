import pytest

from tests.engines import asking
from tests.engines.models import POISON
from tests.engines.vllm_server import CompiledServer
from tests.support.collector import wait_for


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_layer_probes_run_inside_the_compiled_graph(serve, small_model, collector):
    plain = serve("plain", small_model, mode="0", kind=CompiledServer)
    probed = serve("probed", small_model, mode="layers", kind=CompiledServer)
    texts = [
        server.ready(800).complete("The capital of France is", max_tokens=8)["choices"][0]["text"]
        for server in (plain, probed)
    ]
    assert texts[0] == texts[1]
    guilty = probed.complete(f"Look, a{POISON}", max_tokens=1)["id"]
    (title,) = wait_for(lambda: asking.titles(collector, "probed", request_id=guilty))
    assert "model.layers." in title
    assert probed.stop() == 0
    assert asking.settled_titles(collector, "probed") == [title]
    assert "watch(" not in probed.output()
