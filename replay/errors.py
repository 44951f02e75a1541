"""The ways in which work can stop that are not the actor's doing."""


class BadInput(Exception):
    """The user gave something that cannot be used. Exit status 2.

    Example:
        ```python
        try:
            curator.read_run("no-such-run")
        except curator.BadInput as error:
            print(error)
        ```
    """


class Fatal(Exception):
    """The run cannot go on, and retrying would not help. Exit status 1.

    Example:
        ```python
        try:
            run.repair(critic)
        except curator.Fatal as error:
            print(error, len(run.rows()))  # Finished rows are kept.
        ```
    """


class Spent(Fatal):
    """The token budget is used up."""


class Fault(Exception):
    """Infrastructure failed for one piece of work, retries included. That piece is quarantined, never scored.

    Example:
        ```python
        raise curator.Fault("the model's server did not answer")
        ```
    """


PROMPT_TOO_LONG = "the opening prompt alone does not fit the actor's context. Give a shorter one as actor.prompt"
"""The one fault that running a command again cannot mend."""


class CheckFault(Fault):
    """A user's check did not run to its end, or gave no score. The actor may have caused that."""


class TaskFault(Fault):
    """A fault that lies in one task or its recorded steps, and that all their episodes therefore meet."""
