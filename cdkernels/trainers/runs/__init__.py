"""What a run stores: its folder, its log, and the upgrade of older formats."""
