"""Compare two strategies at two stations with generated flows, and write study/report.html."""

import fl5g

results = fl5g.compare(
    [fl5g.generate(1000, seed=1), fl5g.generate(1000, seed=2)],
    strategies=["fedavg", "fedadam"],
    rounds=2,
    steps=40,
    one_profile=True,
    baselines=False,
    out="study",
)

for name, figures in results["strategies"].items():
    print(f"{name:10} accuracy {figures['accuracy']:.1%}, macro F1 {figures['f1']:.1%}")
