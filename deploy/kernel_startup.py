"""Every kernel on the hub runs this first, so that no notebook opens a GPU by accident.

Importing labsupport is quick, and keeps an optimizer of CPU tensors away from the GPUs.
"""

__import__("labsupport")
