"""Update rules, rate policies, snapshots and the training loop."""
