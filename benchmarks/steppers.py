"""The steps that `el.finetune` takes, one for each call, so that they can be timed apart from loading and tracing."""

from collections.abc import Callable, Sequence

from einloom._training.data.examples import Example
from einloom._training.data.source import DataSource
from einloom._training.decoders.sft import Imitation
from einloom._training.methods import method_for
from einloom._training.run import Run
from einloom._training.settings import settle

Step = Callable[[], dict[str, float]]  # gives its line of the log
_ENDLESS = 10**6


def stepper(model, records: Sequence[dict], reward=None, **options) -> Step:
    """Each step takes all of the records."""
    settings = _settings(len(records), options)
    method = method_for(model, settings.method, source := DataSource(records), reward)
    data = method.read(source, None)
    return _steps(method.objective(settings, data, None), data.examples)


def stepper_on_ids(model, ids, **options) -> Step:
    examples = [Example(row, row) for row in ids.astype("int32")]
    return _steps(Imitation(model, _settings(len(examples), options)), examples)


def _settings(batch_size: int, options: dict):
    usual = {"batch_size": batch_size, "steps": _ENDLESS, "save_every": _ENDLESS, "schedule": "constant", "warmup": 0}
    return settle(usual | options, None)


def _steps(objective, examples) -> Step:
    return Run(objective, examples, None, {}, None, None).steps(lambda: False).__next__
