from dataclasses import dataclass

import pytest

import qrover as qr
from qrover.core.errors import InputError, counted, printable
from qrover.core.settings import Settings, setting, unknown_setting

TRAIN = ["discount", "learning_rate", "steps", "episodes", "epsilon", "warmup_steps", "gae_lambda", "tau"]
SOLVE = ["discount", "tolerance", "max_sweeps", "horizon"]


@dataclass(frozen=True, kw_only=True)
class ExampleSettings(Settings):
    discount: float = setting(0.9, "")
    temperature: float = setting(1.0, "")


@pytest.mark.parametrize(
    ("name", "known", "hint"),
    [
        ("gamma", TRAIN, "Use discount."),
        ("beta", SOLVE, "Use discount."),
        ("lr", TRAIN, "Use learning_rate."),
        ("alpha", TRAIN, "Use learning_rate."),
        ("total_timesteps", TRAIN, "Use steps."),
        ("learning_starts", TRAIN, "Use warmup_steps."),  # although learning_rate is spelled more like it
        ("lambda", [*TRAIN, "trace_decay"], "Use gae_lambda, or trace_decay."),
        ("eps", TRAIN, "Use epsilon."),
        ("eps", SOLVE, "Use tolerance, which bounds"),
        ("T", SOLVE, "Use horizon."),
        ("n_episodes", TRAIN, "Use steps, which counts training in steps, not episodes, or episodes, which"),
        ("target_update_interval", TRAIN, "Use tau, which"),
        ("discont", TRAIN, "Did you mean 'discount'?"),
        ("lr", SOLVE, "Ask elsewhere."),  # a setting that is not known is not offered
        ("gravity", TRAIN, "Ask elsewhere."),
    ],
)
def test_another_librarys_word_is_answered_before_a_near_spelling(name, known, hint):
    message = str(unknown_setting(name, known, "verb", "Ask elsewhere."))
    assert message.startswith(f"verb has no setting {name!r}. {hint}")


def test_settings_answer_a_synonym_or_else_list_themselves():
    with pytest.raises(InputError, match=r"Use discount\.$"):
        ExampleSettings.of({"gamma": 0.5}, "verb")
    with pytest.raises(InputError, match=r"Choose from discount, temperature\.$"):
        ExampleSettings.of({"gravity": 0.5}, "verb")
    with pytest.raises(InputError, match="solve has no setting 'max_iter'. Use max_sweeps"):
        qr.solve(qr.problems.forest(), 0.9, max_iter=5)


def test_an_idle_setting_is_refused_only_if_it_was_changed():
    idle = {"temperature": "goes with softmax.", "discount": "has no effect."}
    ExampleSettings(temperature=1.0).refuse_idle(idle)
    ExampleSettings(temperature=2.0).refuse_idle({"discount": "has no effect."})
    with pytest.raises(InputError, match=r"^temperature goes with softmax\.$"):
        ExampleSettings(discount=0.5, temperature=2.0).refuse_idle(idle)


def test_the_shared_wording():
    assert [counted(n, "run") for n in (0, 1, 1200)] == ["0 runs", "1 run", "1,200 runs"]
    assert printable("a\x1b[2J\u202eb\nc\xa0d") == "a\\x1b[2J\\u202eb\nc\xa0d"
