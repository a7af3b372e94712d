from scripts.reference.pages import FOLDER, PAGES, render

for name in PAGES:
    (FOLDER / f"{name}.md").write_text(render(name), encoding="utf-8")
