"""Records the calls of a Hugging Face model from its configuration alone."""

from __future__ import annotations

from benchmark.base.errors import UsageError, describe, one_line
from benchmark.base.settings import Settings
from benchmark.models.cases import ModelCase
from benchmark.models.worker import weightless
from benchmark.models.worker.models import load_turns
from benchmark.models.worker.recording import record_calls
from benchmark.process.messages import ListedCalls
from benchmark.process.worker import process_state


def list_calls(case: ModelCase, settings: Settings, train: bool, seed: int) -> ListedCalls:
    """Build the model without weights, run it once, and return its calls."""
    process_state.apply(settings, seed)
    weightless.assumptions.clear()
    try:
        ((module, arguments),) = load_turns(
            case.name, case.turns, str(settings.device), settings.dtype, seed, has_weights=False
        )
        recorded = record_calls(module.train(train), arguments, train)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{case.text} does not run without its weights: {one_line(describe(error), 200)}") from None
    weight_bytes = sum(weight.numel() * weight.itemsize for weight in module.parameters())
    return ListedCalls(recorded.calls, recorded.left_out, weight_bytes, sorted(weightless.assumptions))
