"""From a cost table to an answer: cost models, the planner and exports."""
