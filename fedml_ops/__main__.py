from fedml_ops.cli import main

main()
