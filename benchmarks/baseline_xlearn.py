"""xLearn: `train FILE THREADS K EPOCHS RATE [TEST_FILE]` or `predict FILE THREADS`.

The model is an FFM if FILE ends in .ffm, and otherwise an FM.
"""

import sys
from pathlib import Path

import xlearn

action, file, threads, *training = sys.argv[1:]
model = xlearn.create_ffm() if file.endswith(".ffm") else xlearn.create_fm()
test_files = training[3:]
model.disableNorm()
if action == "train":
    k, epochs, rate = training[:3]
    settings = {"task": "binary", "k": int(k), "nthread": int(threads)}
    settings |= {"epoch": int(epochs), "lr": float(rate)}
    model.setTrain(file)
    model.disableEarlyStop()
    for test_file in test_files:
        model.setValidate(test_file)
        settings["metric"] = "auc"
    model.fit(settings, "xlearn.model")
else:
    model.setTest(file)
    model.setSigmoid()
    model._set_Param({"nthread": int(threads)})
    model.predict("xlearn.model", "xlearn.scores")
for name in [file, *test_files]:
    Path(f"{name}.bin").unlink()  # xLearn's cache would let the next run skip parsing
