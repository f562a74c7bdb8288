#!/bin/sh
# Make tiny-diffusion-causal from tiny-diffusion, on one GPU in under two minutes.  Usage: train_causal.sh MODELS_DIR
set -e
from=$1/tiny-diffusion to=$1/tiny-diffusion-causal
mkdir -p "$to"
cp "$from"/*.json "$from"/*.jinja "$to"
python "$(dirname "$0")/train.py" "$to" "$to/model.safetensors" --resume "$from/model.safetensors" --causal --eager \
    --seconds 105 --workers 10 --rows 10000 --batch 6 --rate 0.6
