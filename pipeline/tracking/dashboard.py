"""The W&B dashboard, as code."""

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from pipeline.tracking.metrics_log import LOSS_TERMS, RATES

SECTIONS = {
    "Which model is best?": ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large"),
    "Is it learning?": ("loss", "gradient_norm", *RATES),
    "How fast does it go?": ("images_per_second", "data_wait_share", "memory_gb", "checkpoint_seconds", "seconds_left"),
    "Terms of the loss": LOSS_TERMS,
}


def workspace(entity: str, project: str) -> workspaces.Workspace:
    contents: dict[str, list] = {
        title: [panels.LinePlot(title=name, x="step", y=[name]) for name in names] for title, names in SECTIONS.items()
    }
    contents["Where does it go wrong?"] = [
        panels.WeavePanelSummaryTable(table_name="per_class"),
        panels.CustomChart.from_table(
            "precision_recall_table", {"x": "recall", "y": "precision", "stroke": "class"}, {"title": "At IoU 0.5"}
        ),
        panels.MediaBrowser(media_keys=["worst_images"]),
    ]
    contents["Where does it go wrong?"][1].chart_name = "wandb/line/v0"
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="YOLOv3",
        sections=[workspaces.Section(name=title, panels=shown, is_open=True) for title, shown in contents.items()],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
    )
