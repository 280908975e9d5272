//! What each `--help` ends with.

use clap::Command;

const ENDING: &str = "\
Exit codes:
  0    Done. Also when the reader of the output has gone, and when Ctrl-C ends sub, follow, serve or stat
  1    Failed, timed out or was refused; standard error says why
  2    The command line could not be read
  130  Ctrl-C or SIGTERM came before it was done

Sizes and times take units, such as 4MiB and 250ms. NDWIRE_LOG=debug shows more.";

/// Each is shown for every command that it starts with.
const EXAMPLES: &[(&str, &str)] = &[
    ("demo", "See it work"),
    ("demo --workers 8 --passes 2000", "Train with more processes, for longer"),
    ("pub udp://127.0.0.1:7000 a.npy b.npy", "Send two arrays, and wait until they have arrived"),
    ("pub fanout://127.0.0.1:7000 frame.npz --repeat 900 --rate 30Hz", "Feed whoever subscribes"),
    ("sub udp://127.0.0.1:7000 --count 2 --out received", "Save two messages in a folder"),
    ("sub fanout://127.0.0.1:7000 --latest", "Watch a feed without ever holding it up"),
    ("serve --listen 127.0.0.1:7200", "Run a node, with its models in memory"),
    (
        "serve --listen 127.0.0.1:7200 --data models --http 8080",
        "Keep them on disk, and show a page",
    ),
    ("create 127.0.0.1:7200 w --shape 1000,300", "Make zeros, to which each push is added"),
    (
        "create 127.0.0.1:7200 w --from w.npy --updater sync --workers 4 --rule adam",
        "Train in step",
    ),
    ("push 127.0.0.1:7200 w gradient.npy --worker 0", "Push as one of the workers"),
    ("push 127.0.0.1:7200 w rows.npy --rows 5,2", "Update two rows"),
    ("pull 127.0.0.1:7200 w --out w.npy", "Save the published version"),
    (
        "pull 127.0.0.1:7200 w --out w.npy --worker 0",
        "Wait for the pass of this worker's last push",
    ),
    ("follow 127.0.0.1:7200 w --count 10 --out versions", "Save this version and the next nine"),
    ("set 127.0.0.1:7200 w w.npy", "Replace the values"),
    ("set 127.0.0.1:7200 w mask.npy --op mul", "Multiply them by a mask"),
    ("aggregate 127.0.0.1:7200 w nrm2", "Print the Euclidean norm"),
    ("aggregate 127.0.0.1:7200 w dot --rows 5,2", "Print the dot product of two rows"),
    ("apply 127.0.0.1:7200 w clip -1 1", "Bring every element within -1 and 1"),
    ("apply 127.0.0.1:7200 w fill 0 --rows 5,2", "Zero two rows"),
    ("set-lr 127.0.0.1:7200 w 1e-4", "Lower the rate"),
    ("leave 127.0.0.1:7200 w --worker 3", "Stop waiting for a worker that has died"),
    ("join 127.0.0.1:7200 w --worker 3", "Count on it again"),
    ("drop 127.0.0.1:7200,127.0.0.1:7201 w", "Remove a model from both its nodes"),
    ("save 127.0.0.1:7200 w w.safetensors", "Take a checkpoint"),
    ("load 127.0.0.1:7200,127.0.0.1:7201 w w.safetensors", "Go on from it, on two nodes"),
    ("load 127.0.0.1:7200 w model.safetensors --rule adamw --lr 1e-4", "Fine-tune a checkpoint"),
    ("status 127.0.0.1:7200,127.0.0.1:7201", "See the models, and who is holding them up"),
    ("stat", "Watch your streams on this host"),
    ("stat --json", "Print their counters once"),
    ("keygen cluster.key", "Make a key, and then give it to every end with --key-file"),
    ("bench latency udp://127.0.0.1:7000 --size 32", "Time round trips over loopback"),
    ("bench throughput ipc://test --size 1MiB --duration 5s", "Time shared memory"),
    ("bench params --size 4MiB --workers 2", "Time pushes and pulls"),
    ("completions bash", "Print the script; `source <(ndwire completions bash)` loads it"),
];

/// The first example of each of these is shown for the program as a whole.
const FIRST_STEPS: [&str; 4] = ["demo", "sub", "pub", "serve"];

pub fn add_to(program: Command) -> Command {
    let first_steps = FIRST_STEPS.iter().filter_map(|name| of(name).next());
    let program = program.after_help(format!("{}\n{ENDING}", list(first_steps)));
    program.mut_subcommands(|command| add_below("", command))
}

fn add_below(parent: &str, command: Command) -> Command {
    let path = format!("{parent} {}", command.get_name());
    let before = command.get_after_help().map(|it| format!("{it}\n\n")).unwrap_or_default();
    let command = command.after_help(before + &list(of(path.trim_start())));
    command.mut_subcommands(|command| add_below(&path, command))
}

fn of(path: &str) -> impl Iterator<Item = &(&str, &str)> {
    EXAMPLES.iter().filter(move |(line, _)| format!("{line} ").starts_with(&format!("{path} ")))
}

fn list<'a>(examples: impl Iterator<Item = &'a (&'a str, &'a str)>) -> String {
    let examples = examples.map(|(line, purpose)| format!("  # {purpose}\n  ndwire {line}\n"));
    format!("Examples:\n{}", String::from_iter(examples))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_is_a_valid_command_line() {
        for (line, _) in EXAMPLES {
            crate::command().try_get_matches_from(line.split(' ')).expect(line);
        }
    }

    #[test]
    fn every_help_has_an_example() {
        let mut commands = vec![crate::command()];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("\n  ndwire "), "{} has none", command.get_name());
            commands.extend(command.get_subcommands().filter(|it| !it.is_hide_set()).cloned());
        }
    }
}
