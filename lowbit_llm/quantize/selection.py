"""Chooses which weights are packed, and in which format."""

from collections import defaultdict
from fnmatch import fnmatchcase

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..formats import FORMATS, Format
from ..models.builder import Builder, Common
from ..models.patch import find_decoders
from ..models.plan import build_layers
from ..models.vision_wrappers import encoder_modules
from ..nn.layers import PACKABLE, float_matrix
from ..nn.stacks import is_float_stack, stack_names
from ..state.layout import Layout
from .config import LowBitConfig
from .weight import Weight

# A router's rounding would change which experts run.
_ROUTER_NAMES = ("gate", "router")


def vocabulary_format(format: Format) -> Format:
    """For embeddings and the output head, whose errors no later layer averages out."""
    return format if format.bits >= 6 else FORMATS[f"int{min(format.bits + 2, 6)}"]


def promoted(format: Format) -> Format:
    """For the few weights that matter most. BigDL's formats are left as their names say."""
    return vocabulary_format(format) if format.rotated else format


def _vocabulary_modules(model: nn.Module, getter: str) -> list[nn.Module]:
    found = []
    for module in model.modules():
        try:
            found.append(getattr(module, getter)())
        except (AttributeError, NotImplementedError):
            continue
    return [module for module in found if isinstance(module, PACKABLE)]


def _owners_by_weight(model: nn.Module) -> list[dict[str, nn.Module]]:
    """Parameter names and their modules, grouped by tie. On the meta device ties are only names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tied_to = getattr(model, "all_tied_weights_keys", {})
    groups: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for name, parameter in parameters.items():
        source = (
            parameters.get(tied_to.get(name, name), parameter) if parameter.is_meta else parameter
        )
        groups[id(source)][name] = model.get_submodule(name.rpartition(".")[0])
    return list(groups.values())


def _is_router(model: nn.Module, name: str) -> bool:
    """A gate that is as wide as its input, and has no experts beside it, is a plain projection."""
    parent, _, own = name.rpartition(".")
    if own not in _ROUTER_NAMES:
        return False
    outputs, inputs = float_matrix(model.get_submodule(name)).shape
    siblings = model.get_submodule(parent).named_children()
    return outputs < inputs or any("expert" in sibling for sibling, _ in siblings)


def select_weights(model: nn.Module, config: LowBitConfig) -> list[Weight]:
    for part in config.modules_to_not_convert:
        if not any(part in name for name, _ in model.named_modules(remove_duplicate=False)):
            raise ValueError(
                f"modules_to_not_convert has {part!r}, which is part of no module's name. "
                "model.named_modules() lists the names."
            )
    tables = _vocabulary_modules(model, "get_input_embeddings")
    heads = _vocabulary_modules(model, "get_output_embeddings")
    vocabulary = min((t.num_embeddings for t in tables if isinstance(t, nn.Embedding)), default=0)
    layers = _described_layers(model)
    routers = {router for built in layers for router in built.routers}

    def is_packable(name: str, module: nn.Module) -> bool:
        module_name, _, attribute = name.rpartition(".")
        if any(part in module_name for part in config.modules_to_not_convert):
            return False
        if attribute in stack_names(module):
            return all(is_float_stack(module, each) for each in stack_names(module))
        if attribute != "weight" or not isinstance(module, PACKABLE):
            return False
        weight = module._parameters["weight"]
        if (
            weight is None
            or weight.dim() != 2
            or not weight.is_floating_point()
            or not weight.numel()
        ):
            return False
        # Tables of positions, segments and attention biases are small, and added unattenuated.
        if isinstance(module, nn.Embedding) and (
            module.num_embeddings < vocabulary / 2 or module.max_norm
        ):
            return False
        return module not in routers and not _is_router(model, module_name)

    format, weights = FORMATS[config.format or "sym_int8"], []
    unmatched, encoders = set(config.layer_formats), encoder_modules(model)
    for owners in _owners_by_weight(model):
        modules = list(dict.fromkeys(owners.values()))
        packable = all(is_packable(name, module) for name, module in owners.items())
        if packable and len({isinstance(module, Conv1D) for module in modules}) == 1:
            by_token = any(
                isinstance(module, nn.Embedding) or module in heads for module in modules
            )
            name = next(iter(owners))
            weight = Weight(name, modules, vocabulary_format(format) if by_token else format, name)
            if modules[0] in encoders:  # no calibration text reaches a vision tower
                weight.format = promoted(weight.format)
            for pattern, chosen in config.layer_formats.items():
                if any(fnmatchcase(owner, f"*{pattern}*") for owner in owners):
                    weight.format, weight.is_pinned = FORMATS[chosen], True
                    unmatched.discard(pattern)
            weights.append(weight)
    if unmatched:
        raise ValueError(
            f"layer_formats has {min(unmatched)!r}, which matches no weight that is converted. "
            "explain(model) lists the names."
        )
    _apply_family_facts(layers, weights)
    return weights


def _add_bits(weight: Weight, count: int) -> None:
    """Four or more mean int8. Fewer stop at int6, which is the format before it."""
    if weight.format.rotated and not weight.is_pinned:
        bits = 8 if count >= 4 else min(6, weight.format.bits + count)
        weight.format = FORMATS[f"int{max(bits, weight.format.bits)}"]


def _described_layers(model: nn.Module) -> list[Builder]:
    layers = []
    for _, decoder, family in find_decoders(model):
        common = Common(family, decoder.config, decoder, Layout())
        ending = Builder(common).build(decoder.get_submodule(family.final), family.ending)
        layers += [*build_layers(common), ending]
    return layers


def _apply_family_facts(layers: list[Builder], weights: list[Weight]) -> None:
    """Links the weights that share an input, and favours those that measure most sensitive."""
    by_module = {module: weight for weight in weights for module in weight.modules}
    for built in layers:
        for op in built.ops:
            linears = getattr(op, "weights", None) or getattr(op, "gate_up", ())
            modules = (built.linears[linear.name] for linear in linears)
            siblings = [by_module[module] for module in modules if module in by_module]
            for weight in siblings:
                weight.input_name = siblings[0].name
        for module, count in built.extra_bits.items():
            if module in by_module:
                _add_bits(by_module[module], count)
