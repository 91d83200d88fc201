package mobilize.support;

import java.io.PrintWriter;
import org.junit.runner.Description;
import org.junit.runner.JUnitCore;
import org.junit.runner.Request;
import org.junit.runner.notification.Failure;
import org.junit.runner.notification.RunListener;

/** Runs a class of tests, and leaves for each a file that holds its failures. */
public final class Report {
    public static void main(String[] arguments) throws Exception {
        JUnitCore junit = new JUnitCore();
        junit.addListener(new RunListener() {
            private String failures = "";

            @Override
            public void testFailure(Failure failure) {
                failures += failure.getTrace();
                System.err.println(failure.getTrace());
            }

            @Override
            public void testFinished(Description test) throws Exception {
                try (PrintWriter file = new PrintWriter(test.getMethodName() + ".result", "UTF-8")) {
                    file.print(failures);
                }
                failures = "";
            }
        });
        junit.run(Request.aClass(Class.forName(arguments[0])));
        System.exit(0);
    }
}
