PYTHON ?= python3
LABS ?= my-labs
TORCH ?= 2.14.1
SOURCES ?= $(wildcard notebooks/src/*.py)
# More targets for `make test` to run beside its own jobs.
ALSO ?=
# The release whose notebooks students hold.
RELEASE := fe21e39

BIN := .venv/bin
# Cells such as `!torchrun` must find this environment's programs.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Without cached bytecode, every rank of every test compiles the package again.
unexport PYTHONDONTWRITEBYTECODE
NBVAL := $(BIN)/pytest -q --nbval-lax --nbval-current-env --nbval-cell-timeout 300 \
	-p labsupport.course.nbval
# As an instructor would run it on a student's copy: strict, and without our plugin.
STOCK_NBVAL := $(BIN)/pytest -q --nbval --nbval-current-env --nbval-cell-timeout 300
# Under grading, a check that was "not attempted" fails.
GRADED := NBGRADER_EXECUTION=validate
# Prints a job's output when it ends, so that it is not mixed with another job's.
LOG = build/logs/$(subst /,-,$@).log
AT_END = > $(LOG) 2>&1; status=$$?; echo "== $@"; cat $(LOG); exit $$status

.PHONY: lab demo hub site test test-full test-lab test-e2e test-gpu test-torch lint solved student released notebooks bench
.PHONY: quick-jobs full-jobs pytest-labs pytest-course pytest-rest stand-in-selftest

lab: .venv/.course  ## copy the labs to $(LABS) and open JupyterLab there
	$(BIN)/labsupport init "$(LABS)"
	$(BIN)/jupyter lab --ServerApp.root_dir="$(LABS)" \
		--LabApp.default_url=/lab/tree/contents.ipynb $(JUPYTER_FLAGS)

demo: .venv/.course  ## train the tiny model over four ranks
	$(BIN)/labsupport train --dp 4 --steps 300 --sample "The class "

hub: .venv/.hub  ## start a trial JupyterHub on this machine's loopback address
	$(BIN)/python deploy/trial.py $(HUB_FLAGS)

site: .venv/.site  ## build the labs and the manual as a static book in build/site
	$(BIN)/python -m labsupport.course.site build/site

test: solved student | build/logs  ## what CI runs
	$(MAKE) -k -j$(or $(JOBS),2) quick-jobs SELECT="--sample 5"

# Many of the slow tests wait for a time limit, so it takes three jobs to keep two cores busy.
test-full: solved student released | build/logs  ## with the slow tests; every lab as students get it, as released, and on the stand-in for NCCL
	$(MAKE) -k -j$(or $(JOBS),3) full-jobs SELECT="-m 'not gpu and not e2e'"

# One job per notebook in build/$(1) whose number matches $(2).
lab-jobs = $(patsubst build/%.ipynb,nbval/%,$(sort $(wildcard build/$(1)/$(2)_*.ipynb)))

# Jobs start in this order. The notebooks are short and come last, so no core is idle at the end.
quick-jobs: $(ALSO) lint pytest-labs pytest-rest pytest-course \
	$(call lab-jobs,solved,[0-9][0-9]) $(call lab-jobs,student,0[01])

full-jobs: lint pytest-rest pytest-course pytest-labs stand-in-selftest \
	$(foreach copy,solved released/solved student,$(call lab-jobs,$(copy),[0-9][0-9]))

pytest-labs pytest-course: pytest-%:
	@$(BIN)/pytest -q $(SELECT) tests/$* $(AT_END)

pytest-rest:
	@$(BIN)/pytest -q $(SELECT) --ignore tests/labs --ignore tests/course $(AT_END)

stand-in-selftest:
	@$(BIN)/python tests/stand_in_nccl.py $(BIN)/labsupport selftest --device cuda $(AT_END)

nbval/student/%: build/student/%.ipynb
	@$(STOCK_NBVAL) $< $(AT_END)

nbval/%: build/%.ipynb
	@$(GRADED) $(NBVAL) $< $(AT_END)

build/logs:
	mkdir -p $@

test-lab: .venv/.dev  ## one lab's tests, and its notebook with the answers pasted in: LAB=05
	@test -f notebooks/src/$(LAB)_*.py || { echo "Name a lab by its two digits: make test-lab LAB=05"; exit 2; }
	$(BIN)/ruff check labsupport/labs/lab$(LAB)_* tests/labs/lab$(LAB)_* notebooks/src/$(LAB)_*.py
	$(BIN)/pytest -q tests/labs tests/course/test_notebooks.py tests/course/test_student_copy.py -k "$(basename $(notdir $(wildcard notebooks/src/$(LAB)_*.py)))"
	$(BIN)/labsupport selftest --device cpu $(LAB)

test-e2e: .venv/.dev  ## two students on a real hub, in Chromium
	$(BIN)/pytest -q -m e2e tests/e2e

test-gpu: .venv/.dev  ## the tests and the solved labs on CUDA; ranks share GPUs if there are too few
	$(BIN)/pytest -q -m "not full and not e2e" --device cuda
	$(BIN)/labsupport selftest --device cuda --share-gpu

test-torch:  ## the tests and the solved labs with PyPI's CUDA build of torch $(TORCH); needs no GPU
	$(PYTHON) -m venv build/torch-$(TORCH)
	build/torch-$(TORCH)/bin/pip install --quiet torch==$(TORCH) --editable ".[dev]"
	PATH="$(CURDIR)/build/torch-$(TORCH)/bin:$$PATH" pytest -q
	build/torch-$(TORCH)/bin/labsupport selftest

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

solved: .venv/.dev  ## write the labs with their answers pasted in to build/solved
	rm -rf build/solved
	$(BIN)/python -m labsupport.course.build --solved build/solved

student: .venv/.dev  ## write the students' copies to build/student
	rm -rf build/student
	$(BIN)/labsupport init build/student

released: .venv/.dev  ## write the solved labs of $(RELEASE), from git, to build/released/solved
	rm -rf build/released && mkdir -p build/released
	git archive -o build/released/source.tar $(RELEASE) labsupport notebooks
	cd build/released && tar -xf source.tar && \
		$(CURDIR)/$(BIN)/python -m labsupport.course.build --solved solved

notebooks: .venv/.dev  ## rebuild the notebooks from $(SOURCES)
	$(BIN)/python -m labsupport.course.build $(SOURCES)

bench: .venv/.dev  ## run on a machine that is doing nothing else
	@status=0; for script in benchmarks/[a-z]*.py; do \
		echo "== $$script"; $(BIN)/python $$script || status=1; done; exit $$status

.venv/.course: pyproject.toml
	$(PYTHON) scripts/install.py
	@touch $@

.venv/.hub .venv/.site: .venv/.%: pyproject.toml
	$(PYTHON) scripts/install.py "[$*]"
	@touch $@ .venv/.course

.venv/.dev: pyproject.toml
	$(PYTHON) scripts/install.py "[dev]"
	@touch $@ .venv/.course .venv/.hub .venv/.site
