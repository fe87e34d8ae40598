"""Prints what TensorBoard's own reader finds in a folder of event files."""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0, "tensors": 0}).Reload()
found = {tag: [[event.step, event.value] for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
for tag in events.PluginTagToContent("text"):
    found[tag] = [[event.step, event.tensor_proto.string_val[0].decode()] for event in events.Tensors(tag)]
print(json.dumps(found))
