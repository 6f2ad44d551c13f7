"""Where a run's conversations, and the target's hidden states for them, come from.

Each source is a `DataSource` (`base.py`), and `choose.py` picks one by what `--data` names.

    --data                    source        hidden states
    records, or nothing       generated.py  made by the target here: stored once, or online
    a folder from `collect`   stored.py     read from that feature set
    another tool's dumps      dumped.py     read from those files
    the URL of a vLLM server  streamed.py   requested from it at every step

All but the stored one first write their conversations into the run's folder (`collected.py`).
"""
