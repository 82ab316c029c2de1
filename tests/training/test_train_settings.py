from kanzoo.training.settings import TrainSettings


def test_learning_rate_warms_up_stays_constant_and_decays():
    settings = TrainSettings(steps=10, learning_rate=4, warmup=0.2, decay=0.4)
    assert [settings.get_learning_rate(step) for step in range(1, 11)] == [2, 4, 4, 4, 4, 4, 4, 3, 2, 1]
