"""What a check keeps for the debugger, the report and `audit`, which have no framework."""
