"""Sessions: ranks that stay alive, with their variables, from one `%%torchrun` cell to the next.

A session is one job whose directory is reused for every cell. Each cell has its own trace.

| Module | Runs in | Job |
| --- | --- | --- |
| `registry` | The launcher | Lists the open sessions |
| `session` | The launcher | Starts a session, runs its cells, and closes it |
| `variables` | The launcher | Decides which of the notebook's variables a cell sends |
| `parameters` | Both | Lets variables that are sent in different cells share parameters |
| `stopping` | The launcher | Ends a failed cell without breaking the process groups |
| `control` | A rank | Waits for the next cell, and pauses when `stopping` asks |
"""
