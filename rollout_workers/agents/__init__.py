"""Tools and environments: run the user's code, read the policy's calls, and write what it sees next. Internal."""
