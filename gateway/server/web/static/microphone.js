// Records from the microphone.

const CAUSES = {
  NotAllowedError: "The browser does not let this page use the microphone. Allow it in the site's settings.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};
const INSECURE = "Browsers offer the microphone only over HTTPS or on localhost. An audio file works here too.";
// A browser's filters are made for calls, and cost a speech model words that it would have heard.
const UNFILTERED = { echoCancellation: false, noiseSuppression: false };

/**
 * Starts to record, or throws an error whose message is for the user.
 * Returns `stop`, and the promise of the `file`, which also comes if the microphone is unplugged.
 */
export async function record() {
  if (!isSecureContext) throw new Error(INSECURE);
  let stream;
  const release = () => stream?.getTracks().forEach((track) => track.stop());
  try {
    stream = await navigator.mediaDevices.getUserMedia({ audio: UNFILTERED });
    const recorder = new MediaRecorder(stream);
    const file = new Promise((resolve) => {
      recorder.ondataavailable = ({ data }) => {
        release();
        // Some servers go by the name's ending, and browsers differ in their format.
        const ending = data.type.match(/^\w+\/(\w+)/)?.[1] ?? "webm";
        resolve(new File([data], `recording.${ending}`, { type: data.type }));
      };
    });
    recorder.start();
    return { file, stop: () => recorder.stop() };
  } catch (error) {
    release();
    throw new Error(CAUSES[error.name] ?? `The recording could not start. ${error.message}`);
  }
}
