"""Which resumes the hook takes for whole. It runs in this process, with a list in place of its worker."""

import copy
import io
import json

import pytest

from gpuq_hook import channel, program
from gpuq_hook.identity import Identity
from gpuq_hook.state import fingerprints, verdicts

pytestmark = pytest.mark.frameworks
SAVED_AT = 12


@pytest.fixture(scope="session")
def adapter():
    """PyTorch stays patched, and a second patch would count every step twice."""
    import torch

    from gpuq_hook.adapters import torch as found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            program, "_run", program.Run(Identity("run", "", ""), "train.py", True, "train.py")
        )
        patch.setattr(channel, "tell", lambda *arguments, **fields: None)
        found.patch(torch)
        yield found


@pytest.fixture
def resume(adapter, monkeypatch):
    """Runs a loop until two steps after its save, and then from that save. Returns the verdict."""

    def attempt(make_loop, saved, records):
        events = []
        orders = {"records": records, "added": [], "has_on_resume": False, "declined": []}
        monkeypatch.setattr(channel, "orders", lambda: orders | {"folders": ["/job"]})
        monkeypatch.setattr(
            channel, "tell", lambda event, **fields: events.append({"event": event, **fields})
        )
        monkeypatch.setattr(fingerprints.options, "ways", list)
        monkeypatch.setattr(verdicts, "_passed", set())
        monkeypatch.setattr(adapter, "steps", adapter.Steps())
        written = make_loop().run(saved)
        assert not [each for each in events if each["event"] == "aside"]
        return written, json.loads(json.dumps(events))

    def run(make_loop):
        saved, events = attempt(make_loop, None, [])
        records = {
            e["id"]: e["data"] | {"is_borrowed": False} for e in events if e["event"] == "record"
        }
        _, events = attempt(make_loop, saved, list(records.values()))
        last = [each for each in events if each["event"] == "verdict"][-1]
        assert last["step"] == (0 if last["verdict"] == "started_over" else SAVED_AT)
        return last["verdict"], *last["missing"]

    return run


class Loop:
    """Each variant changes one thing about a loop that is right."""

    def __init__(self):
        import torch

        self.torch = torch
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 1))
        self.optimizer = self.make_optimizer()
        self.schedule = self.make_schedule(torch.optim.lr_scheduler)
        self.count = 0

    def make_optimizer(self):
        return self.torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def make_schedule(self, kinds):
        return kinds.LambdaLR(self.optimizer, lambda step: 1 - step / 20)

    def parts(self):
        parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}
        return {name: part for name, part in parts.items() if part is not None}

    def save(self):
        return {name: part.state_dict() for name, part in self.parts().items()}

    def load(self, saved):
        for name, part in self.parts().items():
            part.load_state_dict(saved[name])
        self.count = SAVED_AT

    def loss(self):
        self.optimizer.zero_grad()
        return self.model(self.torch.randn(4, 8)).square().mean()

    def step(self):
        self.loss().backward()
        self.optimizer.step()

    def after_step(self):
        if self.schedule is not None:
            self.schedule.step()

    def run(self, saved):
        file = io.BytesIO()
        if saved:
            self.load(self.torch.load(io.BytesIO(saved)))
        for index in range(3 if saved else SAVED_AT + 2):
            self.step()
            self.count += 1
            self.after_step()
            if index + 1 == SAVED_AT:
                self.torch.save(self.save(), file)
        return file.getvalue()


class ForgetsSchedule(Loop):
    def load(self, saved):
        super().load(saved | {"schedule": self.schedule.state_dict()})


class ForgetsEverything(Loop):
    def load(self, saved):
        pass


class ForgetsOneLayer(Loop):
    def load(self, saved):
        super().load(saved)
        self.model[1].reset_parameters()


class SavesNoOptimizer(Loop):
    def make_schedule(self, kinds):
        return None

    def parts(self):
        return {"model": self.model}


class HasNoOptimizerState(SavesNoOptimizer):
    def make_optimizer(self):
        return self.torch.optim.SGD(self.model.parameters(), lr=0.01)


class ForgetsAConstantSchedule(ForgetsSchedule):
    def make_schedule(self, kinds):
        return kinds.LambdaLR(self.optimizer, lambda step: 1)


class ForgetsAScheduleThatHasNotBitten(ForgetsSchedule):
    def make_schedule(self, kinds):
        return kinds.StepLR(self.optimizer, 50)


class ForgetsAScheduleWithoutMemory(ForgetsSchedule):
    def make_schedule(self, kinds):
        return kinds.ExponentialLR(self.optimizer, 0.9)


class SetsItsRateAfterEachStep(Loop):
    def make_schedule(self, kinds):
        return None

    def after_step(self):
        self.optimizer.param_groups[0]["lr"] = 0.01 * (1 - self.count / 20)


class ForgetsItsCount(SetsItsRateAfterEachStep):
    def load(self, saved):
        super().load(saved)
        self.count = 0


class SavesBeforeItsScheduleSteps(Loop):
    def step(self):
        if self.count and self.count != getattr(self, "loaded_at", None):
            self.schedule.step()
        super().step()

    def after_step(self):
        pass

    def load(self, saved):
        super().load(saved)
        self.loaded_at = self.count


class SavesInHalfPrecision(Loop):
    def save(self):
        saved = copy.deepcopy(super().save())
        saved["model"] = {name: tensor.half() for name, tensor in saved["model"].items()}
        for state in saved["optimizer"]["state"].values():
            state.update({name: state[name].bfloat16() for name in ("exp_avg", "exp_avg_sq")})
        return saved


class SkipsStepsToFindItsScale(Loop):
    def __init__(self):
        super().__init__()
        self.scaler = self.torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2**-20)

    def step(self):
        self.scaler.scale(self.loss() * 1e18).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def make_optimizer(self):
        return self.torch.optim.RMSprop(self.model.parameters(), lr=0.01)


class TakesAnEmptyStepToLoad(Loop):
    def load(self, saved):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        get_state_dict(self.model, self.optimizer)
        super().load(saved)


class HasTwoOptimizers(Loop):
    def __init__(self):
        super().__init__()
        self.critic = self.torch.nn.Linear(8, 1)
        self.second = self.torch.optim.Adam(self.critic.parameters())

    def parts(self):
        return super().parts() | {"critic": self.critic, "second": self.second}

    def step(self):
        super().step()
        self.critic(self.torch.randn(4, 8)).sum().backward()
        self.second.step()


class ForgetsItsSecondOptimizer(HasTwoOptimizers):
    def load(self, saved):
        super().load(saved | {"second": self.second.state_dict()})


VERDICTS = {
    Loop: ("whole",),
    HasNoOptimizerState: ("whole",),
    ForgetsAConstantSchedule: ("whole",),
    ForgetsAScheduleWithoutMemory: ("whole",),
    SetsItsRateAfterEachStep: ("whole",),
    SavesBeforeItsScheduleSteps: ("whole",),
    SavesInHalfPrecision: ("whole",),
    SkipsStepsToFindItsScale: ("whole",),
    TakesAnEmptyStepToLoad: ("whole",),
    HasTwoOptimizers: ("whole",),
    ForgetsSchedule: ("partial", "learning rate"),
    ForgetsAScheduleThatHasNotBitten: ("partial", "learning rate"),
    ForgetsItsCount: ("partial", "learning rate"),
    ForgetsOneLayer: ("partial", "weights"),
    SavesNoOptimizer: ("partial", "optimizer"),
    ForgetsItsSecondOptimizer: ("partial", "optimizer"),
    ForgetsEverything: ("started_over", "weights", "optimizer", "learning rate"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loop", VERDICTS, ids=lambda loop: loop.__name__)
def test_the_verdict(resume, loop):
    assert resume(loop) == VERDICTS[loop]
