PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/.ready
PROTO_ENV := .venv-proto/.ready
FRAMEWORKS_ENV := .venv-frameworks/.ready
DEMO_ENV := .venv-demo/.ready
NEWEST_ENV := .venv-newest/.ready
NEWEST_PYTHON := 3.14
# Tests mostly wait for leases and processes, so more of them run at once than there are cores.
TEST_JOBS ?= 4
# Tests start thousands of processes. With PYTHONDONTWRITEBYTECODE set, each would compile gpuq anew.
COMPILE := -m compileall -q sdk services
FAULTS ?= 200
RENTALS ?= 500

.PHONY: help demo demo-pool chaos-pools bench-nodes test test-quick test-faults test-web screenshots test-slow test-checker test-frameworks test-newest simulate chaos bench bench-goodput bench-scale \
	bench-recovery bench-links bench-overhead bench-checkpoint bench-scheduler bench-projects \
	bench-inside bench-groups bench-results bench-privacy bench-hook bench-market bench-data bench-watching \
	check proto generate docs fmt

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-18s %s\n", $$1, $$2}' Makefile

demo: $(DEMO_ENV) ## Train a PyTorch project, kill its worker, and watch it resume elsewhere
	.venv-demo/bin/python examples/demo.py

demo-pool: $(ENV) ## Run a sweep on stand-in machines that a pool rents, loses and releases
	$(BIN)/python examples/demo_pool.py

test: $(ENV) ## Run the tests, on real etcd, MinIO and processes
	$(BIN)/python $(COMPILE)
	$(BIN)/pytest -n $(TEST_JOBS) --dist worksteal

test-quick: $(ENV) ## Run the tests that need no server: the unit tests, and the simulation's scenes
	$(BIN)/pytest -n $(TEST_JOBS) --dist worksteal tests/unit tests/sim

test-faults: $(ENV) ## Run a minute of chaos, seeds of the simulation, the property tests and the providers' faults
	$(BIN)/pytest -n $(TEST_JOBS) --dist worksteal -m faults

test-web: $(ENV) ## Test the web page in headless Chromium, which must be on PATH
	$(BIN)/pytest -n 2 -m web tests/web

screenshots: $(ENV) ## Picture every view of the web page, into build/screenshots
	$(BIN)/python -m tests.web.screenshots build/screenshots

test-slow: $(ENV) ## Run the tests that take minutes each
	$(BIN)/pytest -n $(TEST_JOBS) -m slow

test-checker: $(ENV) ## Take out one guard at a time, and see the simulation's checker notice
	$(BIN)/pytest -n 2 -m "checker and not slow"

test-frameworks: $(FRAMEWORKS_ENV) ## Resume the jobs of real frameworks, and check the verdicts
	env -u PYTHONDONTWRITEBYTECODE .venv-frameworks/bin/pytest -n 3 --dist worksteal -m frameworks

test-newest: $(NEWEST_ENV) ## Run part of the tests on the newest Python that gpuq supports
	.venv-newest/bin/python $(COMPILE)
	.venv-newest/bin/pytest -n $(TEST_JOBS) --dist worksteal \
		tests/unit/cli tests/unit/sdk tests/unit/hook tests/e2e/test_clients.py \
		$(addprefix tests/integration/worker/,attempt/test_running.py inside)

simulate: $(ENV) ## Cause faults in a simulated cluster, and check every promise (FAULTS=200, SEED=N, WITHOUT=GUARD)
	$(BIN)/python -m tests.sim --faults $(FAULTS) $(if $(SEED),--seed $(SEED)) $(if $(WITHOUT),--without $(WITHOUT))

chaos: $(ENV) ## Break real processes at random, and check every promise (FAULTS=200, SEED=N)
	$(BIN)/python -m tests.chaos --faults $(FAULTS) $(if $(SEED),--seed $(SEED))

chaos-pools: $(ENV) ## Rent from faulty stand-ins while coordinators fail, and check the bill (RENTALS=500)
	$(BIN)/python -m tests.chaos.pools --rentals $(RENTALS) $(if $(SEED),--seed $(SEED))

bench: $(ENV) ## Time a job's start beside HyperQueue and xargs, around transfers and after failures
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.dispatch
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.releases

bench-recovery: $(FRAMEWORKS_ENV) ## Time a PyTorch job's moves between nodes behind slow links
	.venv-frameworks/bin/python -m benchmarks.recovery

bench-goodput: $(FRAMEWORKS_ENV) ## Account for eight training workers' time while they keep freezing
	.venv-frameworks/bin/python -m benchmarks.goodput

bench-nodes: $(ENV) ## Time the install line, a pool's first create, and an upgrade's silence
	$(BIN)/python -m benchmarks.nodes

bench-inside: $(ENV) ## Time exec, copies through a tunnel, and containers' starts (needs root)
	$(BIN)/python -m benchmarks.inside

bench-groups: $(ENV) ## Time a loss and a checkpoint of a job on two nodes, beside a job on one
	$(BIN)/python -m benchmarks.groups

bench-results: $(ENV) ## Measure what metrics cost, and how soon values and plots show (needs Chromium)
	$(BIN)/python -m benchmarks.results

bench-privacy: $(ENV) ## Measure what the front takes of a fast link, and confinement of a start
	$(BIN)/python -m benchmarks.privacy

bench-hook: $(FRAMEWORKS_ENV) ## Measure what the hook adds to Python's start and to a training step
	.venv-frameworks/bin/python -m benchmarks.hook

bench-market: $(ENV) ## Add up the bill for 1,000 jobs on a simulated market, beside two other ways to choose
	$(BIN)/python -m benchmarks.market

bench-data: $(ENV) ## Time cold starts beside plain uv, and a resume and an S3 input over a long link
	$(BIN)/python -m benchmarks.data

bench-watching: $(FRAMEWORKS_ENV) ## Measure readings, notifications, --stop-worst, and a long history
	env -u PYTHONDONTWRITEBYTECODE .venv-frameworks/bin/python -m benchmarks.watching

bench-links: $(ENV) ## Measure how much of a long, fast link uploads and downloads fill
	$(BIN)/python -m benchmarks.links

bench-overhead: $(ENV) ## Measure the CPU time that checkpoints take from a job
	$(BIN)/python -m benchmarks.overhead

bench-scale: $(ENV) ## Load one coordinator with 2,000 simulated workers and 200,000 jobs
	$(BIN)/python -m benchmarks.scale

bench-checkpoint: $(ENV) ## Time checkpoints beside bare PUTs, tar, mc and restic (needs 45 GB of disk)
	$(BIN)/python -m benchmarks.checkpoint

bench-scheduler: $(ENV) ## Time placements and large sweeps
	$(BIN)/python -m benchmarks.scheduler

bench-projects: $(ENV) ## Time the watch on a job's folder, a save beside a download, and starts
	$(BIN)/python -m benchmarks.projects
	$(BIN)/python -m benchmarks.releases

check: $(ENV) $(PROTO_ENV) ## Lint, check types and imports, and check the contracts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(foreach image,$(wildcard tests/fixtures/*/contract.binpb),$(BIN)/buf breaking protos --against $(image) &&) true
	$(BIN)/buf format --diff --exit-code protos
	.venv-proto/bin/python scripts/generate_protos.py --check
	$(BIN)/python scripts/generate_options.py --check

proto: $(PROTO_ENV) ## Generate Python code from protos/
	.venv-proto/bin/python scripts/generate_protos.py

generate: $(ENV) proto ## That, and the manual's page of submit options
	$(BIN)/python scripts/generate_options.py

docs: $(ENV) ## Build the manual as a site, in build/site
	$(BIN)/mkdocs build --strict

fmt: $(ENV) ## Format the code and the contracts
	$(BIN)/buf format -w protos
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

$(ENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# An old generator in an environment of its own: its code runs on protobuf 5.29 to 7.
$(PROTO_ENV):
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0 protobuf==5.29.5
	touch $@

# Most of its files are never imported, so Python compiles the others on first use.
$(FRAMEWORKS_ENV): pyproject.toml constraints.txt examples/trainers/requirements.txt \
		tests/frameworks/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet --no-compile -c constraints.txt -e '.[dev]' \
		-r tests/frameworks/requirements.txt
	touch $@

$(DEMO_ENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -c constraints.txt -e . numpy torch==2.13.0
	touch $@

# The interpreter is conda-forge's, installed as `gpuqctl up` installs etcd.
$(NEWEST_ENV): $(ENV)
	rm -rf .venv-newest build/python
	$(BIN)/python -m gpuq_cli.local.programs python=$(NEWEST_PYTHON) $(CURDIR)/build/python/prefix
	build/python/prefix/bin/python -m venv .venv-newest
	.venv-newest/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
