//! Workers on a real Slurm: one node, on loopback.

use std::process::{Child, Command, Stdio};

use crate::support::*;

struct Cluster<'a> {
    scene: &'a Scene,
    daemons: Vec<Child>,
}

impl<'a> Cluster<'a> {
    fn start(scene: &'a Scene) -> Self {
        let port = || std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (folder, host) =
            (scene.path("slurm").display().to_string(), std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap());
        let (host, controller, node) = (host.trim().split('.').next().unwrap(), port(), port());
        let config = format!(
            "ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={controller}\nSlurmdPort={node}\nAuthType=auth/none\nCredType=cred/none\n\
             CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nSlurmdParameters=config_overrides\nReturnToService=2\nStateSaveLocation={folder}\nSlurmdSpoolDir={folder}/spool\n\
             SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/node.pid\nSchedulerParameters=sched_interval=1\n\
             NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2\nPartitionName=all Nodes=one Default=YES State=UP\n"
        );
        scene.write("slurm/slurm.conf", config);
        scene.write("slurm/spool/.keep", "");
        let mut cluster = Self { scene, daemons: Vec::new() };
        for line in ["slurmctld -D", "slurmd -D -N one"] {
            let daemon = cluster.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            cluster.daemons.push(daemon);
        }
        wait_for("the node", || {
            Finished::of(&mut cluster.command("sinfo -h -o %t")).stdout.starts_with("idle\n").then_some(())
        });
        cluster
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env("SLURM_CONF", self.scene.path("slurm/slurm.conf"));
        command
    }

    fn run(&self, line: &str) -> String {
        Finished::of(&mut self.command(line)).ok().stdout
    }

    fn wait_for_jobs(&self, state: &str, count: usize) -> Vec<String> {
        let jobs = || self.run(&format!("squeue -h -o %i -t {state}")).lines().map(str::to_owned).collect::<Vec<_>>();
        wait_for(&format!("{count} jobs {state}"), || Some(jobs()).filter(|jobs| jobs.len() == count))
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        let _ = self.command("scancel --partition=all").status();
        for daemon in &mut self.daemons {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }
}

#[test]
#[ignore = "needs root, slurmctld, slurmd and slurm-client"]
fn jobs_queue_run_side_by_side_are_retried_and_are_cancelled() {
    let scene = Scene::with_steps(&[22, 44, 66]);
    let cluster = Cluster::start(&scene);
    // While the file `stall` exists, a job that has started does not reach its worker.
    scene.write("watch.yaml", r#"{workers: 2, timeout_seconds: 8, launcher: [srun, -n1, sh, -c, 'while [ -e stall ]; do sleep 0.1; done; exec "$@"', sh]}"#);
    scene.write("stall", "");
    cluster.run("scontrol update PartitionName=all State=DOWN");
    let start = || {
        scene.watch_with(
            &format!("{SCORING} --config watch.yaml"),
            &[("SLURM_CONF", scene.path("slurm/slurm.conf").as_os_str())],
        )
    };
    let mut daemon = start();
    let queued = cluster.wait_for_jobs("PENDING", 2);
    std::thread::sleep(std::time::Duration::from_secs(9));
    cluster.run("scontrol update PartitionName=all State=UP");
    assert_eq!(cluster.wait_for_jobs("RUNNING", 2), queued, "time in the queue is not a hang");

    // Pre-emption cancels a job in just this way.
    cluster.run(&format!("scancel {}", queued[0]));
    daemon.wait_for_log("trying again");
    std::fs::remove_file(scene.path("stall")).unwrap();
    scene.assert_settles(&[(22, 22), (44, 44), (66, 66)], 0);

    scene.write("stall", "");
    scene.save(88, 88);
    cluster.wait_for_jobs("RUNNING", 1);
    cluster.run("scontrol update PartitionName=all State=DOWN");
    scene.save(110, 110);
    cluster.wait_for_jobs("PENDING", 1);
    assert_eq!(daemon.stop().code(), Some(0));
    cluster.wait_for_jobs("PENDING,RUNNING", 0);

    let daemon = start();
    cluster.wait_for_jobs("PENDING", 2);
    drop(daemon);
    cluster.wait_for_jobs("PENDING,RUNNING", 0);
}
