package mobilize.chat;

import static java.nio.charset.StandardCharsets.UTF_8;

import android.app.AlertDialog;
import android.content.Context;
import android.os.Handler;
import android.os.Looper;
import android.view.View;
import android.widget.EditText;
import android.widget.Toast;
import java.io.IOException;
import java.io.OutputStream;
import java.net.HttpURLConnection;
import java.net.URL;

/** Lets the user report a reply to the app's maker. Google Play requires that, without leaving the app. */
final class Report {
    private static final int TIMEOUT_MILLIS = 20_000;

    private Report() {}

    static boolean isOffered(Context context) {
        return !context.getString(R.string.report_url).isEmpty();
    }

    /** Nothing is sent until the user has agreed. */
    static void ask(Context context, Turn turn) {
        View form = View.inflate(context, R.layout.report, null);
        EditText comment = form.findViewById(R.id.comment);
        ChatApplication app = (ChatApplication) context.getApplicationContext();
        new AlertDialog.Builder(context)
                .setTitle(R.string.report)
                .setMessage(R.string.report_question)
                .setView(form)
                .setNegativeButton(android.R.string.cancel, null)
                .setPositiveButton(R.string.send, (dialog, button) -> send(app, turn, comment.getText().toString()))
                .show();
    }

    private static void send(ChatApplication app, Turn turn, String comment) {
        String report = Json.object(
                "schema", 1,
                "app", app.getPackageName(),
                "model", app.controller().state().name,
                "message", turn.message,
                "thought", turn.thought(),
                "answer", turn.answer(),
                "comment", comment.trim()).toString();
        new Thread(() -> {
            int outcome = post(app.getString(R.string.report_url), report) ? R.string.reported : R.string.report_failed;
            new Handler(Looper.getMainLooper()).post(() -> Toast.makeText(app, outcome, Toast.LENGTH_LONG).show());
        }).start();
    }

    /** A redirect counts as a failure, because following it would drop the report. */
    private static boolean post(String url, String json) {
        try {
            HttpURLConnection connection = (HttpURLConnection) new URL(url).openConnection();
            try {
                connection.setConnectTimeout(TIMEOUT_MILLIS);
                connection.setReadTimeout(TIMEOUT_MILLIS);
                connection.setInstanceFollowRedirects(false);
                connection.setRequestProperty("Content-Type", "application/json");
                connection.setDoOutput(true);
                try (OutputStream out = connection.getOutputStream()) {
                    out.write(json.getBytes(UTF_8));
                }
                return connection.getResponseCode() / 100 == 2;
            } finally {
                connection.disconnect();
            }
        } catch (IOException e) {
            return false;
        }
    }
}
