"""`run_attack`: one attack on tensors in memory, without a grid or a store."""
