"""Which layouts the framework can run."""

from dataclasses import fields

from labsupport.schedules.catalogue import split_layers
from labsupport.specs import Layout, ModelConfig, SpecError

SCHEDULE_NAMES = ("gpipe", "1f1b", "zb-h1", "zb-h2")
_SUPPORTED = {"dp", "tp", "pp", "cp", "ep", "zero", "sequence_parallel", "schedule"}
_SUPPORTED |= {"global_batch", "micro_batch", "seq_len"}


def is_zero_bubble(layout: Layout) -> bool:
    """Return whether the schedule of `layout` splits the backward pass into B and W."""
    return layout.schedule in ("zb-h1", "zb-h2")


def check_layout(config: ModelConfig, layout: Layout) -> None:
    """Raise `SpecError` unless the framework can train the model `config` under `layout`.

    It needs no process group, so call it before any rank starts.
    """
    layout.check(config)
    split_layers(config.layers, layout.pp)
    for field in fields(layout):
        if field.name not in _SUPPORTED and getattr(layout, field.name) != field.default:
            raise SpecError(f"The framework has no `{field.name}` option. Leave it out.")
    if config.capacity_factor is not None:
        raise SpecError("The framework drops no tokens. Leave out the capacity factor.")
    if layout.schedule not in SCHEDULE_NAMES:
        raise SpecError(
            f"The framework has no schedule called {layout.schedule!r}. "
            f"Choose from: {', '.join(SCHEDULE_NAMES)}."
        )
    if is_zero_bubble(layout) and layout.zero > 1:
        raise SpecError(
            f"ZeRO-{layout.zero} reduces each gradient during the backward pass, but the "
            f"{layout.schedule} schedule computes the weight gradients later. "
            "Use ZeRO stage 0 or 1, or the 1f1b schedule."
        )
