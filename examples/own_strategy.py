"""A Flower strategy of your own, compared with FedAvg on generated flows.

The commands take it too:

    cd examples && fl5g compare a.csv b.csv --out study --strategy own_strategy:Damped
    PYTHONPATH=examples fl5g-coordinator run --strategy own_strategy:Damped
"""

from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg


class Damped(FedAvg):
    """Moves the global model only part of the way to the stations' mean."""

    def __init__(self, rate=0.8):
        super().__init__()
        self.rate = rate

    def configure_train(self, server_round, arrays, config, grid):
        self.before = {name: array.numpy() for name, array in arrays.items()}
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        moved = {name: old + self.rate * (mean[name].numpy() - old) for name, old in self.before.items()}
        return ArrayRecord({name: Array(array) for name, array in moved.items()}), metrics


if __name__ == "__main__":
    import fl5g

    results = fl5g.compare(
        [fl5g.generate(1000, seed=1), fl5g.generate(1000, seed=2)],
        strategies=["fedavg", Damped, Damped(rate=0.3)],
        rounds=2,
        steps=40,
        one_profile=True,
        baselines=False,
    )
    for name, figures in results["strategies"].items():
        print(f"{name:20} accuracy {figures['accuracy']:.1%}")
