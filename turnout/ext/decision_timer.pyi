from typing import Any

from turnout.ext.classifier import NativeClassifier

def mean_nanoseconds(classifier: NativeClassifier, flows: list[Any], rounds: int) -> float: ...
