from dragoman.cli import app

app(prog_name="dragoman")
