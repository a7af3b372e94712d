#!/usr/bin/env bash
# Keeps a demo worker busy, and after DEMO_HEALTHY_REQUESTS breaks it with the fault named by $1.
set -euo pipefail

fault=$1
# Each holds " the", which is the token that the tokenizer fault adds.
prompts=("Scientists at the university say" "At the end of a long road" "When the storm had passed,")

requests() {
    for ((n = 0; ; n++)); do
        if ((n == DEMO_HEALTHY_REQUESTS)); then
            printf '{"fault": "%s"}\n' "$fault"
        fi
        printf '{"id": "%s-%d", "prompt": "%s"}\n' "$HOSTNAME" "$n" "${prompts[n % ${#prompts[@]}]}"
        sleep 2
    done
}

# Not a pipeline: SIGTERM must reach the worker, which then says goodbye to the collector.
exec python -m tensortap.demo_worker "$DEMO_MODEL" < <(requests)
