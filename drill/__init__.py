"""The incident drill: real replicas, planted faults, and a score of what tensortap said of them.

`kinds` is the catalogue, and `schedule` draws a run from it. `run` plays that on the `fleet` under
`traffic`. `issues` reads the JSON API and `engine_signals` reads vLLM's own, for `scoring` and the
`report`. The product is told nothing: only the drill knows what was planted.
"""
