"""The mechanics that the scripts share. Start with run.py.

run.py         a run: batches, steps, checkpoints, resuming
update.py      one update: accumulation, ranks, clipping, schedule
device.py      device, precision, compilation, inference in batches
flags.py       the common flags, and which files they name
options.py     the flags that switch on extras/
prepare.py     freezing, and applying extras/
numbers.py     types for numeric flags
terms.py       terms that extras add to a loss
scoring.py     how likely a model finds given text
stats.py       intervals and tests
trials.py      one run of a sweep
classify.py    labelled rows in; scores and prediction files out
verse.py       poems in; chrF and its baselines out
decoding.py    weights laid out for sampling
cuda_graph.py  a decoding step, recorded and replayed
even.py        attention for rows of one length
checkpoint.py  what a checkpoint holds
folder.py      a run's folder and its log
interrupts.py  Ctrl-C and SIGTERM
progress.py    the progress line
"""
