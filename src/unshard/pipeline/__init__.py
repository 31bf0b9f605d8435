"""The steps of a conversion, which the command line, Prefect and DVC all call."""
