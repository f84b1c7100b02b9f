"""Debugging ranks: `breakpoint()` while they run, and `%debug` after they have failed.

| Module | Runs in | Job |
| --- | --- | --- |
| `prompt` | Both | pdb, restricted to the student's frames |
| `breakpoints` | A rank | Opens that prompt at `breakpoint()` |
| `turns` | The launcher | Connects one stopped rank at a time to the student |
| `saving` | A rank | Copies its frames and variables after a failure |
| `post_mortem` | The launcher | Opens those copies, for `%debug` and `rank_variables` |
"""
