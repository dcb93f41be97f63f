from streamscope.cli.main import main

raise SystemExit(main())
