"""Why a deployed value differs. A cause is named only if it gives the deployed side's numbers."""
