"""Train a small model on generated flows, use it at once, and save it as model.onnx."""

import fl5g

model = fl5g.train(fl5g.generate(2000, seed=1), per_class=200)  # without per_class: slower, and better

unseen = fl5g.generate(8000, seed=2)
print(f"accuracy on other generated flows: {fl5g.evaluate(unseen, model=model)['accuracy']:.1%}")
print(len(fl5g.detect(unseen, model=model).alerts), "alerts")
model.save("model.onnx")
