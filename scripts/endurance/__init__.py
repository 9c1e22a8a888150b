"""The soak and the power cuts: one random workload, held to one model. Run them through scripts/."""
