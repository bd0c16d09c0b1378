"""Score the shipped model on generated, labelled flows."""

import fl5g

scores = fl5g.evaluate(fl5g.generate(2000))

print(f"{scores['rows']} rows, accuracy {scores['accuracy']:.1%}")
for name, recall in scores["recall"].items():
    print(f"{name:16}{recall:7.1%}")
