"""One function for each command. The CLI, the Python API, the demo, the campaign and the doctor all call it."""
