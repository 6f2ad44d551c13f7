"""A drafter that learns from the requests that it serves.

live.py        on the engine's thread: swaps the drafter between two steps, and goes back
probation.py   whether live acceptance has fallen since a swap
supervisor.py  on a thread of its own: stores conversations, and starts rounds of training
process.py     a round's process, which is paused while the engine has work
round.py       in that process: trains a candidate, and compares it with the live drafter
source.py      the conversations of one round, as the trainer reads them
vocabulary.py  moves the draft vocabulary toward the traffic
store.py       the bounded store of hidden states
folder.py      the folder of `--learn`, which holds the best drafter so far
"""
