#!/bin/sh
# Usage: run-starter.sh GESSO MODEL PROMPT
# Answers the prompt with the model, or with the bundled tiny one if the Hub cannot supply it.
set -eu
gesso=$1 model=$2 prompt=$3
tiny=$(dirname "$0")/../tests/models/tiny-diffusion

is_hub_id() { [ ! -e "$model" ] && [ "${model#*/}" != "$model" ]; }
is_cached() { HF_HUB_OFFLINE=1 "$gesso" get "$model" >/dev/null 2>&1; }

if ! is_hub_id || is_cached || "$gesso" get "$model" >/dev/null; then
    exec "$gesso" generate -- "$model" "$prompt" </dev/null
fi
cat >&2 <<END
The Hub could not supply $model, so the bundled tiny diffusion model answers instead.
It knows only a few prompts, such as "Tell me a story.", "List the planets." and "What is the capital of France?"
END
# On a prompt that it does not know, it may never stop.
exec "$gesso" generate --max-tokens 768 -- "$tiny" "$prompt" </dev/null
