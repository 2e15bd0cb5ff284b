from ablations.reports.dashboard import lay_out_study


def dashboard_metrics(study):
    """Every key of a study's runs that the dashboard names, x axes and images included."""
    panels = [panel for view in lay_out_study(study) for row in view.sections.values() for panel in row]
    return {key for panel in panels for key in (panel.x, panel.y) if key and not key.startswith("figures/")}
