import sys

import keras
import numpy
import pace

data = numpy.random.default_rng(0).normal(size=(64, 8))
model = keras.Sequential([keras.layers.Dense(16, activation="tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 100)), "mse")


def narrate(epoch, logs):
    print(f"epoch {epoch + 1} done")
    logs["score"] = float(epoch)
    pace.step(epoch, 20, 0.3)


callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_end=narrate),
    keras.callbacks.ModelCheckpoint("best.keras", "score", save_best_only=True, mode="min"),
    keras.callbacks.CSVLogger("history.csv"),
]
if "--backup" in sys.argv:
    model.build((None, 8))
    callbacks.append(keras.callbacks.BackupAndRestore("backup"))
history = model.fit(data, data.sum(1), epochs=20, callbacks=callbacks, verbose=0).history
print(
    f"{len(history['loss'])} epochs, {int(model.optimizer.iterations)} steps, best {callbacks[1].best}"
)
