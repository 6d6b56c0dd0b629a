import pickle

import pytest

from workbench.core.errors import SettingError
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.sac.settings import SacSettings
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.timing.settings import TimingSettings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("total_steps", " 1e6 ", 10**6),
        ("total_steps", "1,000,000", 10**6),
        ("total_steps", "1_000", 1000),
        ("total_steps", 4096.0, 4096),
        ("seed", str(2**64 - 1), 2**64 - 1),
        ("gamma", "0,995", 0.995),
        ("gamma", 1, 1.0),
        ("anneal", "OFF", False),
        ("device", "CPU", "cpu"),
    ],
)
def test_values_as_people_type_them(name, text, value):
    read = getattr(TrainSettings.from_values({name: text}), name)
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("learning_rte", 1, "Did you mean 'learning_rate'"),
        ("gamma", "1.5", "number from 0 to 1, not '1.5'"),
        ("gamma", "nan", "number from 0 to 1"),
        ("gamma", "", "number from 0 to 1"),
        ("gamma", [0.9], "not a list"),
        ("gamma", True, "number from 0 to 1"),
        ("seed", 2**64, "whole number from 0 to"),
        ("seed", "1e999999999", "whole number"),
        ("epochs", "2.5", "whole number from 1 to 100"),
        ("total_steps", "50.000", "ambiguous"),
        ("reward_scale", "1,500", "ambiguous"),
        ("anneal", "maybe", "true or false"),
        ("device", "cudaa", "Did you mean 'cuda'"),
    ],
)
def test_a_wrong_value_names_its_setting(name, text, message):
    with pytest.raises(SettingError, match=message) as caught:
        TrainSettings.from_values({name: text})
    assert caught.value.setting == name


def test_a_name_takes_either_spelling():
    assert TrainSettings.from_values({"normalize": "true"}).normalise
    for value in (True, False):
        assert SacSettings.from_values({"normalise_states": value}).normalize_states is value


def test_settings_that_do_not_fit_together():
    with pytest.raises(SettingError, match="at least 16 samples"):
        TrainSettings.from_values({"num_envs": 2, "rollout_steps": 2, "minibatches": 8})


@pytest.mark.parametrize(
    "kind", [SamplerSettings, RandomnessSettings, TimingSettings, TrainSettings]
)
def test_every_setting_is_explained_and_survives_the_trip_to_a_worker(kind):
    assert all(field.doc for field in kind.fields().values())
    settings = kind.from_values({"seed": 3})
    assert pickle.loads(pickle.dumps(settings)).values() == settings.values()
