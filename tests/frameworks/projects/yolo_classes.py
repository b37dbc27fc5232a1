from pathlib import Path

import pace
from PIL import Image
from ultralytics import YOLO

for split in ("train", "val"):
    for colour in ("red", "blue"):
        (folder := Path("data", split, colour)).mkdir(parents=True, exist_ok=True)
        for index in range(4):
            Image.new("RGB", (32, 32), colour).save(folder / f"{index}.png")
model = YOLO("yolo11n-cls.yaml")
model.add_callback("on_train_epoch_start", lambda trainer: pace.step(trainer.epoch, 8, 0.5))
options = {"imgsz": 32, "batch": 4, "nbs": 4, "workers": 0, "plots": False, "amp": False}
model.train(data="data", epochs=8, project=str(Path("runs").absolute()), **options)
