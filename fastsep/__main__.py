from fastsep.cli.main import main

main(prog_name="fastsep")
