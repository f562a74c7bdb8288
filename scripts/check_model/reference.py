"""transformers' model in float32, with the weights of only one layer in memory at a time."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

from weights import UnreadableError, Weights

# The logits' divisor at a block's first step, from which the second step is conditioned.
DIVISOR = 0.8


def without_parameters(config: Any) -> torch.nn.Module:
    """Buffers such as RoPE's frequencies are computed as usual."""

    def to_meta(_module: torch.nn.Module, _name: str, parameter: torch.Tensor | None) -> torch.Tensor | None:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    is_diffusion = config.model_type == "diffusion_gemma"
    kinds = [getattr(transformers, name) for name in config.architectures or [] if hasattr(transformers, name)]
    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        if is_diffusion or kinds:
            model = (transformers.DiffusionGemmaForBlockDiffusion if is_diffusion else kinds[0])(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config)
    return model.float().eval()


class Reference:
    def __init__(self, folder: Path) -> None:
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.text_config = self.config.get_text_config()
        self.weights = Weights(folder)
        if "qwen3_5" in self.config.model_type and any(
            name.startswith("language_model.") for name in self.weights.paths
        ):
            raise UnreadableError("mlx-lm changes Qwen3.5's norms and convolutions, which transformers does not undo")
        self.model = without_parameters(self.config)
        self.names: dict[int, list[str]] = defaultdict(list)
        self.shapes: dict[int, torch.Size] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            self.names[id(parameter)].append(name)
            self.shapes[id(parameter)] = parameter.shape
        self.arrange(self.model, "")

    def fill(self, parameter: torch.Tensor, values: torch.Tensor) -> None:
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, requires_grad=False))

    def load(self, parameters: Any) -> None:
        for parameter in parameters:
            if parameter.is_meta:
                self.fill(parameter, self.weights.read(self.names[id(parameter)], self.shapes[id(parameter)]))

    def unload(self, module: torch.nn.Module) -> None:
        for parameter in module.parameters():
            self.fill(parameter, torch.empty(self.shapes[id(parameter)], device="meta"))

    def load_rows(self, table: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        """Gives a lookup table only the rows that it is asked for."""
        ids, places = inputs[0].unique(return_inverse=True)
        key = id(table.weight)
        self.fill(table.weight, self.weights.read(self.names[key], self.shapes[key], ids))
        table.padding_idx = None
        return places

    def arrange(self, module: torch.nn.Module, path: str) -> None:
        if any(part in path for part in ("vision", "visual", "audio")):
            return
        is_layer = path.rstrip("0123456789.").endswith("layers") and path.rstrip(".")[-1].isdigit()
        for name, buffer in module.named_buffers(recurse=is_layer):
            if name.endswith("layer_scalar"):
                buffer.copy_(self.weights.read([path + name], buffer.shape))
        if is_layer:
            module.register_forward_pre_hook(lambda layer, _: self.load(layer.parameters()))
            module.register_forward_hook(lambda layer, *_: self.unload(layer))
        elif path.endswith("embed_tokens_per_layer."):
            module.register_forward_pre_hook(self.load_rows)
        else:
            self.load(module.parameters(recurse=False))
            for name, child in module.named_children():
                self.arrange(child, f"{path}{name}.")

    def last_logits(self, ids: list[int], count: int) -> torch.Tensor:
        return self.model(input_ids=torch.tensor([ids]), logits_to_keep=count, use_cache=False).logits[0]

    def canvas_logits(self, prompt: list[int], canvas: list[int]) -> torch.Tensor:
        """A block's first pass, and then the same canvas conditioned on that pass."""
        encoder, cache = self.model.model.encoder, transformers.DynamicCache(config=self.text_config)
        masks = encoder.create_masks_for_generate(self.config, torch.empty(1, len(prompt), 0), None, cache, None, None)
        cache = encoder(input_ids=torch.tensor([prompt]), attention_mask=masks, past_key_values=cache).past_key_values
        inputs = {"past_key_values": cache, "decoder_input_ids": torch.tensor([canvas])}
        plain = self.model(**inputs).logits
        return torch.cat([plain[0], self.model(**inputs, self_conditioning_logits=plain / DIVISOR).logits[0]])
