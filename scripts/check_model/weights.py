"""Reads a checkpoint's tensors as float32, under the names that transformers gives its parameters.

transformers cannot load MLX's or ModelOpt's quantized files, and holds the others whole. So they are expanded here, one
at a time, from each format's definition. No code is shared with gesso's reader.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
VALUES_AT_ONCE = 1 << 21  # so that the temporaries stay in cache, and malloc uses them again


class UnreadableError(Exception):
    pass


def unpack(stored: torch.Tensor, columns: int) -> torch.Tensor:
    """Each row is one stream of codes, lowest bit first."""
    octets = stored.contiguous().view(torch.uint8)
    bits = octets.shape[-1] * 8 // columns
    per_run = 8 // math.gcd(8, bits)  # the fewest codes that fill whole bytes
    runs, codes = octets.unflatten(-1, (columns // per_run, -1)), []
    for index, shift in (divmod(i * bits, 8) for i in range(per_run)):
        code = runs[..., index] >> shift
        if shift + bits > 8:
            code |= runs[..., index + 1] << 8 - shift
        codes.append(code & (1 << bits) - 1)
    return torch.stack(codes, -1).flatten(-2)


def spread(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Gives each value the scale of its block. FP8's blocks of 128 may be cut short by the matrix's edge."""
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for axis, (blocks, length) in enumerate(zip(scales.shape, shape, strict=True)):
        if blocks not in (1, length):
            side = 128 if -(-length // 128) == blocks else length // blocks
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, length)
    return scales


class Weights:
    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        paths = sorted(folder.glob("model*.safetensors"))
        if index.exists() and not (folder / "model.safetensors").exists():
            named = {folder / name for name in json.loads(index.read_text())["weight_map"].values()}
            paths = sorted(path for path in named if path.exists()) or paths
        self.paths = {name: path for path in paths for name in safe_open(path, "pt").keys()}  # noqa: SIM118

    def stored(self, name: str) -> torch.Tensor:
        """Mapped anew each time, so that its pages leave this process with it."""
        return safe_open(self.paths[name], "pt").get_tensor(name)

    def part(self, module: str, *names: str) -> torch.Tensor | None:
        for name in names:
            for spelled in f"{module}.{name}", f"{module}_{name}", module + name.removeprefix("weight"):
                if spelled in self.paths:
                    return self.stored(spelled)
        return None

    def expand(self, module: str, values: torch.Tensor, shape: torch.Size, rows: slice | torch.Tensor) -> torch.Tensor:
        """Some of the module's outermost rows."""
        whole = len(values)

        def of_rows(*names: str) -> torch.Tensor | None:
            found = self.part(module, *names)
            if found is None or found.numel() == 1:
                return found if found is None else found.float().reshape(())
            found = found.view(torch.uint8) if found.dtype == torch.uint8 else found.float()
            return (found if len(found) == whole else spread(found, torch.Size([whole, *found.shape[1:]])))[rows]

        if values.dtype.is_floating_point and values.element_size() > 1:
            return values[rows].float()
        packed, columns = values.view(torch.uint8)[rows], shape[-1]
        scales, biases = of_rows("scales", "weight_scale", "weight_scale_inv"), of_rows("biases")
        if scales is None or self.part(module, "weight_zero_point", "weight_g_idx") is not None:
            raise UnreadableError(f"{module} is quantized in a way that this check does not read")
        is_mlx = self.part(module, "scales") is not None
        if biases is not None:
            codes = unpack(packed, columns).float()
        elif values.dtype == torch.int32:
            codes = unpack(packed, columns).float() - (1 << packed.shape[-1] * 8 // columns - 1)
        elif packed.shape[-1] == columns:
            codes = packed.view(torch.float8_e4m3fn).float()
        else:
            codes = E2M1[unpack(packed, columns).int()]
        if scales.dtype == torch.uint8:
            is_nvfp4 = is_mlx and scales.shape[-1] * 16 == columns
            scales = scales.view(torch.float8_e4m3fn).float() if is_nvfp4 else torch.exp2(scales.float() - 127)
        result = codes * spread(scales, codes.shape)
        if (factor := of_rows("weight_scale_2")) is not None:
            result *= spread(factor, codes.shape)
        if (divisor := of_rows("weight_global_scale")) is not None:
            result /= spread(divisor, codes.shape)
        return result if biases is None else result + spread(biases, codes.shape)

    def module(self, module: str, shape: torch.Size, rows: torch.Tensor | None = None) -> torch.Tensor | None:
        values = self.part(module, "weight", "weight_packed")
        if values is None or values.ndim == 0:
            return values if values is None else values.float()
        if rows is not None:
            return self.expand(module, values, shape, rows)
        result, step = torch.empty(shape), max(1, VALUES_AT_ONCE // shape[1:].numel())
        for first in range(0, len(result), step):
            result[first : first + step] = self.expand(module, values, shape, slice(first, first + step))
        return result

    def experts(self, module: str, shape: torch.Size) -> torch.Tensor | None:
        """A fused parameter, from mlx-lm's halves or from one module for each expert."""
        if not (found := re.fullmatch(r"(.*)\.experts\.(gate_up|down)_proj", module)):
            return None
        parent, kinds = found[1], found[2].split("_")
        result = torch.empty(shape)
        for kind, half in zip(kinds, result.chunk(len(kinds), 1), strict=True):
            holders = [f"{parent}.{holder}.{kind}_proj" for holder in ("experts.switch_glu", "switch_mlp")]
            stacked = next((name for name in holders if f"{name}.weight" in self.paths), None)
            targets = (
                {stacked: half} if stacked else {f"{parent}.experts.{i}.{kind}_proj": t for i, t in enumerate(half)}
            )
            for name, target in targets.items():
                if (values := self.module(name, target.shape)) is None:
                    return None
                target.copy_(values)
        return result

    def read(self, names: list[str], shape: torch.Size, rows: torch.Tensor | None = None) -> torch.Tensor:
        """A parameter has several names if it is tied."""
        for module in (spelled.removesuffix(".weight") for name in names for spelled in spellings(name)):
            found = self.module(module, shape, rows)
            if found is not None or (found := self.experts(module, shape)) is not None:
                return found
        raise UnreadableError(f"the checkpoint has no tensor for transformers' {names[0]}")


def spellings(name: str) -> Iterator[str]:
    """Hugging Face's name, and then MLX's."""
    yield name
    yield name.replace("model.language_model.", "language_model.model.")
    yield f"language_model.{name}"
