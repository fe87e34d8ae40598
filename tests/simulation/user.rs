//! What a user does to a run, to its folders and to its settings.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use rand::seq::IteratorRandom;
use stepwatch::config::*;
use stepwatch::control::*;
use stepwatch::record::{AnyPath, Protocol};

use crate::disk::Folder;
use crate::trainer::Measure;
use crate::world::{Happening, Outcome, World};

pub struct User {
    pub state: PathBuf,
    /// Where the trainer is pointed.
    pub folder: PathBuf,
    pub watched: Vec<PathBuf>,
    pub measure: Measure,
    set_name: String,
    data_folder: u64,
    /// Among the runs, or else in the state folder.
    keeps_among_runs: bool,
    backup: Option<Folder>,
    orders: OnceCell<Arc<Orders>>,
}

impl Measure {
    pub fn of(path: &Path, size: SampleSize) -> Self {
        let data = path.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0);
        Self { data, size: size.at_most() / 1000 }
    }

    pub fn protocol(self) -> Protocol {
        Protocol(1 << 32 | self.data << 16 | self.size)
    }

    pub fn from_protocol(protocol: Protocol) -> Self {
        Self { data: protocol.0 >> 16 & 0xffff, size: protocol.0 & 0xffff }
    }
}

impl User {
    pub fn new(keeps_among_runs: bool) -> Self {
        Self {
            state: "/nowhere/state".into(),
            folder: "/nowhere/out".into(),
            watched: vec!["/nowhere/out".into()],
            measure: Measure { data: 0, size: 4 },
            set_name: "val".into(),
            data_folder: 0,
            keeps_among_runs,
            backup: None,
            orders: OnceCell::new(),
        }
    }

    pub fn orders(&self) -> Arc<Orders> {
        self.orders.get_or_init(|| Arc::new(self.write_orders())).clone()
    }

    fn write_orders(&self) -> Orders {
        let data = |name: &str| AnyPath(format!("/nowhere/data-{}/{name}", self.data_folder).into());
        let settings = Settings::new(&Section {
            val: Some(Sets(vec![(self.set_name.clone(), data(&self.measure.data.to_string()))])),
            train: Some(data("train")),
            sample_bytes: Some(SampleSize::Bytes(1000 * self.measure.size)),
            ..Section::default()
        });
        let settings = settings.unwrap();
        let prepared = Prepared { sets: SetRecipes::new(&settings), sheet: None, sheet_key: None, tasks: Vec::new() };
        let config = RunConfig {
            dir: self.folder.clone(),
            settings,
            tasks: TaskSettings::default(),
            thresholds: Thresholds::default(),
            hook: Some(Hook { command: vec!["scancel".into()], webhook: Some("a webhook".into()), ..Hook::default() }),
            group: None,
            keep_dir: Some(if self.keeps_among_runs { "/nowhere".into() } else { self.state.join("kept") }),
            cpu_share: DEFAULT_CPU_SHARE,
            tensorboard: false,
            stall_seconds: None,
            timeout: Duration::from_secs(3600),
        };
        Orders { config, preparation: Preparation::Done(prepared.into()), run_patterns: self.watched.clone() }
    }
}

impl World {
    pub fn let_the_user_act(&mut self) -> Outcome {
        self.is_calm = false;
        let act = match self.random.random_range(0..16) {
            0 | 1 => Self::resume,
            2..=4 => Self::start_another_experiment,
            5 => Self::move_the_run,
            6 => Self::move_the_state,
            7 | 8 => Self::back_up_or_restore,
            9 | 10 => Self::edit_the_settings,
            11 | 12 => Self::fill_the_disk,
            13 => Self::set_the_clocks,
            14 => Self::meddle_with_files,
            _ => Self::forget,
        };
        act(self)?;
        self.note_file_event();
        Ok(())
    }

    fn did(&mut self, what: &'static str, how: impl std::fmt::Debug) {
        self.tell(|| format!("USER: {what} {how:?}"));
        self.tally.count(what);
    }

    fn change_config(&mut self) -> Outcome {
        self.user.orders.take();
        if self.random.random_bool(0.5) { self.read_config() } else { self.kill_daemon(0.5) }
    }

    /// Whatever it was writing is deleted, or the next trainer would refuse to start.
    pub fn stop_the_trainer(&mut self) {
        self.trainer = None;
        self.disk.folders.values_mut().for_each(|folder| folder.files.retain(|_, file| file.is_whole));
    }

    /// From any checkpoint of the experiment that last saved there.
    fn resume(&mut self) -> Outcome {
        self.stop_the_trainer();
        let Some(folder) = self.disk.folders.get(&self.user.folder) else { return Ok(()) };
        let Some(latest) = folder.files.values().max_by_key(|file| file.inode.max(file.stamp)) else { return Ok(()) };
        let own = folder.files.values().filter(|file| latest.lineage.contains(&file.weights()));
        let from = own.choose(&mut self.random).unwrap().clone();
        self.did("resume", from.weights());
        self.may_fire_again(from.weights().experiment);
        self.note_resume_that_may_pass_for_another(from.weights());
        self.saves_left = self.saves_left.max(4);
        self.start_trainer(self.user.folder.clone(), from.weights().experiment, from.lineage.to_vec());
        Ok(())
    }

    fn start_another_experiment(&mut self) -> Outcome {
        self.stop_the_trainer();
        let way = ["in place", "after rm -rf", "after mv"][self.random.random_range(0..3)];
        self.did("new experiment", way);
        self.note_experiment_that_may_pass_for_another();
        let old = (way != "in place").then(|| self.disk.folders.remove(&self.user.folder)).flatten();
        if let Some(old) = old.filter(|_| way == "after mv") {
            let aside = PathBuf::from(format!("/nowhere/old-{}", self.disk.number()));
            self.disk.folders.insert(aside.clone(), old);
            if self.random.random_bool(0.5) {
                self.user.watched.push(aside);
                self.change_config()?;
            }
        }
        let experiment = self.add_experiment();
        self.saves_left = self.saves_left.max(7);
        self.start_trainer(self.user.folder.clone(), experiment, Vec::new());
        Ok(())
    }

    /// Alone, or with the project and its data. The trainer goes on in the new place.
    fn move_the_run(&mut self) -> Outcome {
        let Some(folder) = self.disk.folders.remove(&self.user.folder) else { return Ok(()) };
        let (number, is_project) = (self.disk.number(), self.random.random_bool(0.5));
        let to = PathBuf::from(if is_project {
            format!("/nowhere/project-{number}/out")
        } else {
            format!("/nowhere/out-{number}")
        });
        self.did("move", &to);
        self.note_move_that_may_leave_no_trace();
        self.disk.folders.insert(to.clone(), folder);
        self.trainer.iter_mut().for_each(|trainer| trainer.folder.clone_from(&to));
        self.user.watched.retain(|watched| *watched != self.user.folder);
        self.user.watched.push(to.clone());
        self.user.folder = to;
        self.user.data_folder += u64::from(is_project);
        self.change_config()
    }

    fn move_the_state(&mut self) -> Outcome {
        self.kill_daemon(0.5)?;
        let to = PathBuf::from(format!("/nowhere/state-{}", self.disk.number()));
        self.did("move", &to);
        for kept in self.disk.kept.values_mut() {
            if let Ok(within) = kept.path.strip_prefix(&self.user.state) {
                kept.path = to.join(within);
            }
        }
        self.user.state = to;
        self.user.orders.take();
        Ok(())
    }

    /// `cp -a`, which keeps times, and later `rm -rf` and `cp -a` back.
    fn back_up_or_restore(&mut self) -> Outcome {
        let Some(mut backup) = self.user.backup.take() else {
            self.user.backup = self.disk.folders.get(&self.user.folder).cloned();
            let delay = self.climate.gap * self.random.random_range(1.0..8.0);
            self.after(delay, Happening::Restore);
            return Ok(());
        };
        self.stop_the_trainer();
        self.did("restore", backup.files.values().map(|file| file.weights()).collect::<Vec<_>>());
        self.note_restore_that_may_pass_for_another();
        backup.birth = self.disk.number();
        backup.files.retain(|_, file| file.is_whole);
        for file in backup.files.values_mut() {
            file.inode = self.disk.number();
            self.may_fire_again(file.weights().experiment);
        }
        self.disk.folders.insert(self.user.folder.clone(), backup);
        if self.random.random_bool(0.5) { self.resume() } else { Ok(()) }
    }

    pub fn restore(&mut self) -> Outcome {
        if self.user.backup.is_some() {
            self.back_up_or_restore()?;
            self.note_file_event();
        }
        Ok(())
    }

    fn edit_the_settings(&mut self) -> Outcome {
        let way = ["sample_bytes", "the data's place", "the set's name", "other data"][self.random.random_range(0..4)];
        self.did("settings", way);
        match way {
            "sample_bytes" => self.user.measure.size += 4,
            "the data's place" => self.user.data_folder += 1,
            "the set's name" => self.user.set_name.push('x'),
            _ => {
                self.user.measure.data += 1;
                (0..self.experiments.len()).for_each(|experiment| self.may_fire_again(experiment));
            }
        }
        self.change_config()
    }

    fn fill_the_disk(&mut self) -> Outcome {
        // In checkpoints. Near one is where deleting a copy decides whether the next save fits.
        let room = [0.0..3.0, 0.6..1.2][self.random.random_range(0..2)].clone();
        let (free, seconds) = (self.random.random_range(room), [3.0, 40.0, 40.0][self.random.random_range(0..3)]);
        self.did("full disk", (free, seconds));
        self.disk.free_when_full = Some((free, self.disk.unlinked_copies()));
        self.database.is_full.set(free < 0.5);
        self.after(seconds, Happening::FreeTheDisk);
        Ok(())
    }

    fn set_the_clocks(&mut self) -> Outcome {
        let jump = self.random.random_range(-1e5..1e5);
        self.did("clock jump", jump);
        *[&mut self.file_clock, &mut self.own_clock][self.random.random_range(0..2)] += jump;
        Ok(())
    }

    /// `chmod -R` on the runs, or an edit or a deletion in `best`.
    fn meddle_with_files(&mut self) -> Outcome {
        let way = ["chmod", "edit", "damage", "delete"][self.random.random_range(0..4)];
        self.did("meddling", way);
        if way == "chmod" {
            self.disk
                .folders
                .values_mut()
                .flat_map(|folder| folder.files.values_mut())
                .for_each(|file| file.stamp += 1 << 32);
            return Ok(());
        }
        self.has_meddled = true;
        for kept in self.disk.kept.values_mut() {
            kept.copies.retain(|copy| way != "delete" || copy.name != BEST);
            for best in kept.copies.iter_mut().filter(|copy| copy.name == BEST && copy.soundness != Soundness::Damaged)
            {
                best.soundness = if way == "edit" { Soundness::Edited } else { Soundness::Damaged };
            }
        }
        Ok(())
    }

    fn forget(&mut self) -> Outcome {
        let runs = self.database.with_runs(|runs| {
            runs.values().map(|stored| (stored.run.id, stored.run.conditions.keeping.owner.clone())).collect::<Vec<_>>()
        });
        let Some((run, owner)) = runs.into_iter().choose(&mut self.random).filter(|_| !self.database.is_full.get())
        else {
            return Ok(());
        };
        self.did("forget", run);
        self.database.ask_to_forget(run);
        self.forgotten.insert(owner);
        (0..self.experiments.len()).for_each(|experiment| self.may_fire_again(experiment));
        Ok(())
    }
}
