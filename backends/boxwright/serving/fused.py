"""A fused model's batch, from checked pictures to replies, in this process or in the hub."""

from boxwright.hub.relay import Relay
from boxwright.pipeline import Found, Pipeline
from boxwright.refusal import RefusalError
from boxwright.serving.intake import Intake
from boxwright.serving.jobs import Reply, Tally
from boxwright.serving.replies import all_outputs


def fused_replies(intake: Intake, runner: Pipeline | Relay, tally: Tally) -> list[Reply]:
    """Run a batch, and give each of its requests the whole model's outputs."""
    outcomes: list[Found | RefusalError] = []
    if intake.pictures:
        outcomes = runner.run_batch(intake.pictures, intake.thresholds, intake.want_masks).found()
        tally.batch_sizes.append(len(outcomes))

    replies: list[Reply] = []
    for results in intake.by_job(outcomes):
        if isinstance(results, RefusalError):
            replies.append(results)
            continue
        tally.detections += sum(len(found.scores) for found in results)
        replies.append(all_outputs(results))
    return replies
